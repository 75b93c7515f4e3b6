"""Putting whole variables and layers on chosen devices."""
