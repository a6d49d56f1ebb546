"""`map_blocks`: how a user's own function is sent to the nodes, recognised and priced."""
