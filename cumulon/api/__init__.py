"""The entry points, such as `cm.run` and `cm.optimize`."""
