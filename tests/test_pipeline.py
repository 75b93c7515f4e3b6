from example_runs import pipeline_test

test_the_pipeline_equals_its_stages_in_sequence = pipeline_test("numpy", 1, 5)
