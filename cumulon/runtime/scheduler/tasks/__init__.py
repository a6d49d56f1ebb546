"""Turns the tiles of a stage into tasks. Start with `maker.TaskMaker`."""
