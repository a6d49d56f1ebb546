"""Storage that outlives a loss of nodes. Start with `store.DurableStore`."""
