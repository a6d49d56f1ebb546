"""Searches node counts, bids and syncs for the cheapest plan that keeps the budget."""
