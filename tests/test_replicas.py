from replica_jobs import replica_test

test_replicas = replica_test("numpy", 1)
