"""Helpers for communication: checks between ranks, and DTensor's collectives."""
