"""Schedules graphs that hold attention for a few query rows."""
