from bench_runs import bench_test, tune_test

test_bench_prints_a_row_for_each_size = bench_test("torch")
test_tune_prints_the_fastest_spec = tune_test("torch")
