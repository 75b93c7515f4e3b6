"""Recognizing a step that is written for one rank, as a contrastive loss is with Horovod.

Such a step hands rows to `Runtime.all_gather` under a tape, and then makes labels from its rank and
``len(x)``, by which it means its own rows. From there to its gradient, the step runs per rank.
"""

import attrs

AMBIGUOUS = (
    "This step has passed rows of the batch to a collective and has summed over the whole batch, so len() "
    "could mean this rank's rows or the batch's."
)
NOTICE = "%s takes len() of a batch whose rows went to a collective, so the rest of the step is per rank. %s"
REMEDY = "Leave out the collective, since the batch is whole already, or use `with rt.per_rank():`."


@attrs.define
class StepState:
    """What a thread's step has done so far."""

    has_sent_rows: bool = False
    has_summed: bool = False
    is_per_rank: bool = False
