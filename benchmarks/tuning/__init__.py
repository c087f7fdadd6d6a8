"""The search that sets `auto`'s constants."""
