from .records import Record as Record
from .tracker import Tracker as Tracker
