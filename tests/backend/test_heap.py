"""The allocator's settings, each in a fresh process, by the pages that it faults in or holds."""

import os
import subprocess
import sys

STEPS = """
import resource
from distcore.backend import Heap

def faults_in_a_step(size=4 << 20, count=24):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray(size) for _ in range(count)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
"""
KEEPING = """
Heap.keep_freed_memory()
trimmer = Heap().trim
trimmer()
first, second = faults_in_a_step(), faults_in_a_step()
trimmer()
after_a_trim = faults_in_a_step()
print(second / first, after_a_trim / first)
"""
KEEPING_ALL = """
Heap.keep_every_block()
first = faults_in_a_step(40 << 20, 1)
print(faults_in_a_step(40 << 20, 1) / first)
"""
KEEPING_ON_A_THREAD = """
import threading
Heap.share_one_arena()
Heap.keep_every_block()

def steps():
    first = faults_in_a_step(80 << 20, 1)
    print(faults_in_a_step(80 << 20, 1) / first)

threading.Thread(target=steps).start()
"""
RELEASING = """
Heap.release_large_blocks()
for size in (4 << 20, 9 << 20):
    first = faults_in_a_step(size, 1)
    print(faults_in_a_step(size, 1) / first)
"""


def shares_of_the_first_steps_faults(program=KEEPING, **settings):
    environ = {
        name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))
    }
    output = subprocess.check_output(
        [sys.executable, "-c", STEPS + program], env=environ | settings, timeout=60
    )
    return map(float, output.split())


def test_freed_memory_is_reused_until_the_heap_outgrows_the_need():
    second, after_a_trim = shares_of_the_first_steps_faults()
    assert second < 0.1 < after_a_trim


def test_the_users_own_settings_stand():
    second, _ = shares_of_the_first_steps_faults(MALLOC_MMAP_THRESHOLD_="65536")
    assert second > 0.5


def test_only_large_blocks_are_released():
    small, large = shares_of_the_first_steps_faults(RELEASING)
    assert small < 0.1 < large


def test_blocks_above_the_limit_of_glibc_can_be_kept():
    (second,) = shares_of_the_first_steps_faults(KEEPING_ALL)
    assert second < 0.1


def test_another_threads_largest_blocks_can_be_kept():
    (second,) = shares_of_the_first_steps_faults(KEEPING_ON_A_THREAD)
    assert second < 0.1
