"""Reading the variables that launchers and schedulers set. Nothing is contacted."""
