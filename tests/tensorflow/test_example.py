from example_runs import training_test

test_the_loss_falls_and_equals_that_of_one_process = training_test("tensorflow")
