"""Making sure that ranks are about to make the same call.

Before any data moves, the members of a group compare a digest of the call in one small round. The round is
the same for every call and uses no framework. So ranks that make different calls still complete it, can show
each other what they passed, and are in step afterwards.

A training step makes the same calls again and again, and a round for each would cost more than the network
does. So a group remembers the *routine* calls that it has agreed on, and all members predict the same next
one. A member that makes that call launches it at once. Any other call takes the round, which ends only if all
members make it. So no two ranks ever launch different calls, and `order` finds those that wait in vain.
"""

from distcore.control.checks.calls import INNER, Call
from distcore.control.checks.checker import CollectiveChecker
from distcore.control.checks.description import Description, Options
from distcore.control.checks.rank import RankChecks

__all__ = ["INNER", "Call", "CollectiveChecker", "Description", "Options", "RankChecks"]
