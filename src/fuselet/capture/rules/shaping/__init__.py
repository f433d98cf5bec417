"""Rules for views, and for copies that only rearrange elements."""
