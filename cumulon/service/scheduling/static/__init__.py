"""Static schedules by abstraction and refinement: groups of similar tasks go to groups of nodes.

After Henzinger, Singh, Wies and Zufferey, "Scheduling Large Jobs by Abstraction Refinement",
EuroSys 2011.
"""

from cumulon.service.scheduling.static.blind import Blind
from cumulon.service.scheduling.static.fisch import Fisch
from cumulon.service.scheduling.static.schedule import Schedule

SCHEDULES: dict[str, type[Schedule]] = {"fisch": Fisch, "blind": Blind}
