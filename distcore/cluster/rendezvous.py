"""The former place of `distcore.control.store.RankStore`. Only tests/support/saving_jobs.py imports it."""

import pkgutil

Rendezvous = pkgutil.resolve_name("distcore.control.store:RankStore")
