from conformance_jobs import conformance_test

test_conformance = conformance_test("torch")
