"""Checks what `distcore bench` prints. How fast it is belongs to the benchmark, not to a test."""

from launching import DISTCORE, output_of


def bench(backend, *options):
    output = output_of(*DISTCORE, "bench", "--backend", backend, *options)
    return [line.removeprefix("[0] ") for line in output.splitlines()]


def bench_test(backend):
    def test():
        title, heading, *rows = bench(backend, "--sizes", "4KiB,1.5MiB")
        assert title.startswith(backend)
        assert heading.split() == ["size", "auto", "ms", "GB/s", "native", "ms", "GB/s", "speed-up"]
        assert [row.split()[:2] for row in rows] == [["4", "KiB"], ["1.5", "MiB"]]
        assert all(float(row.split()[column]) > 0 for row in rows for column in (2, 4))

    return test


def tune_test(backend):
    def test():
        _, heading, *rows, last = bench(backend, "--tune", "-n", "3", "--sizes", "1MiB,40")
        times = {spec: [float(ms) for ms in columns] for spec, *columns in map(str.split, rows)}
        assert heading.split() == ["ms", "40", "B", "1", "MiB"]
        # On one host, the others take the same steps as one of these.
        assert set(times) == {
            "auto",
            "native",
            "xring",
            "rechd",
            "psgpu",
            "pscpu",
            "dgx1",
            "psgpu#3",
            "pscpu#3",
        }
        fields = last.removeprefix("best spec: ").split(":")
        assert fields[1:-1] in ([], ["2k"])
        for column, spec in enumerate((fields[0], fields[-1])):
            assert times[spec][column] <= 1.05 * min(row[column] for row in times.values()) + 0.002

    return test
