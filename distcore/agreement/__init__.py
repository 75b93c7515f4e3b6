"""Making sure that ranks are about to make the same call.

Before any data moves, the members of a group compare a digest of the call in one small round. The round is
the same for every call and uses no framework. So ranks that make different calls still complete it, can show
each other what they passed, and are in step afterwards.
"""

from distcore.agreement.calls import INNER, Call
from distcore.agreement.description import Description, Options
from distcore.agreement.job import Agreement
from distcore.agreement.party import Party

__all__ = ["INNER", "Agreement", "Call", "Description", "Options", "Party"]
