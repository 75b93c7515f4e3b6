"""Orbax's checkpoints under plans, and padding in other libraries' files."""

from pathlib import Path

from check_jobs import Job, checks_test

FILES = [Path(__file__).with_name("foreign_checks.py")]


test_check = checks_test(Job("jax", FILES, 2, 2))
