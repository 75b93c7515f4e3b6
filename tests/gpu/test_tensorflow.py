from ..tensorflow import test_plans as plans
from . import suites

BACKEND, TRACER = "tensorflow", "tensorflow:function"

test_conformance = suites.conformance(BACKEND, TRACER)
test_plans = plans.test_check
TestFaults = suites.faults(BACKEND, TRACER)
test_steps = suites.steps(BACKEND)
