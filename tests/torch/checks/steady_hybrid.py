"""Steady training without shared memory, under plans that need four processes."""

import copy
import os
from unittest import mock

import control_traffic as traffic
import steady
from planned import IN, OUT

import distcore as dc


def check_a_step_that_splits_batch_and_layers_keeps_the_budget_and_the_checks(case):
    rules = {"*.up": OUT, "*.down": IN}
    plans = dc.Plan({"data": 2, "model": 2}, rules, "data"), dc.Plan({"model": 2, "data": 2}, rules)
    for plan in plans:
        with mock.patch.dict(os.environ, DISTCORE_SHARED_MEMORY="0"), steady.fresh(case) as rt:
            training = steady.Training(rt, plan, 1).run()
            with traffic.exchanges() as seen:
                training.run(1)
            traffic.expect_budget(case, seen, str(plan))
            training.compare(case, str(plan))
            before = copy.deepcopy(rt.gather(dict(training.model.named_parameters())))
            x, *rest = rt.shard_batch(tuple(training.batch()))
            rt.local(x).add_(rt.rank)
            with case.raises(dc.ArgumentError, "An input of shape .* differs between the ranks that split"):
                training.update(training.model, x, *rest)
            case.equal(rt.gather(dict(training.model.named_parameters())), before, str(plan))
