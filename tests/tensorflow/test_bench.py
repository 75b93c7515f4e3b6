from bench_runs import bench_test

test_bench_prints_a_row_for_each_size = bench_test("tensorflow")
