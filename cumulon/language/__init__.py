"""What users write: lazy matrices, their sources and programs."""

from cumulon.language.dispatch import NAMESPACE, call_function, call_ufunc
from cumulon.language.ndarray_methods import Handlers, NdarrayMethods
from cumulon.language.subscripts.items import get_item, set_item

NdarrayMethods._handlers = Handlers(call_function, call_ufunc, NAMESPACE, get_item, set_item)
