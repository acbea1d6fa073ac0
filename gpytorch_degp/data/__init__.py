"""Observations, from the form in which users give them to one canonical form."""
