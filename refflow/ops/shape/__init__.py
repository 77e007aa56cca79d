"""Views, and the copies that only rearrange elements."""
