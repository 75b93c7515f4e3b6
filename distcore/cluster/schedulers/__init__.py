"""Reading the variables that launchers and schedulers set. Nothing is contacted.

Each launcher has a reader, which `choice` lists. A reader returns a `Claim` if the variables make this
process a rank, None if they are absent, and a sentence that says why not if only some of them are set.
"""
