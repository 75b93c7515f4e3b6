from recovery_runs import killed_test, shrinking_test

test_a_run_killed_three_times_ends_with_the_same_bits = killed_test("torch", in_ci=True)
test_a_run_that_shrinks_ends_with_the_same_loss = shrinking_test("torch")
