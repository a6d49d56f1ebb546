import gc

from cumulon.tiles.caching import cached_property


class Shared:
    def __init__(self):
        self.side = 3

    @cached_property
    def area(self):
        return self.side**2


def test_an_object_gets_one_dictionary_wherever_a_collection_falls():
    """The callback stands for a thread that a finalizer lets in."""
    thresholds, current, seen, held = gc.get_threshold(), [], [], []

    def look(phase, _):
        if phase == "start" and current:
            seen.append((current[0], vars(current[0])))

    gc.callbacks.append(look)
    try:
        for delay in range(-2, 6):
            gc.set_threshold(10**6)
            shared = Shared()
            # Uses up the dictionaries that Python keeps for reuse.
            held.append([{} for _ in range(100)])
            gc.set_threshold(max(gc.get_count()[0] + delay, 1))
            current.append(shared)
            assert shared.area == 9
            gc.collect(0)
            current.clear()
    finally:
        gc.callbacks.remove(look)
        gc.set_threshold(*thresholds)
    assert seen and all(vars(shared) is attributes for shared, attributes in seen)
