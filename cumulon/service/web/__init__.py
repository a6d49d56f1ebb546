"""The queue's HTTP routes and its page."""
