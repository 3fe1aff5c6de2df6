from .api import buckets as buckets
from .api import diff as diff
from .api import investigate as investigate
from .api import listen as listen
from .api import load as load
from .api import replay as replay
from .app import workbench as workbench
from .errors import WhymissError as WhymissError
from .findings import Cause as Cause
from .findings import Finding as Finding
from .prefix.cache.rules import Rules as Rules
from .prefix.cache.server import Server as Server
from .runtime.audit import audit as audit
from .runtime.compile_cache import CompileCache as CompileCache
from .runtime.expect import expect as expect
from .runtime.generate import generate as generate
from .runtime.sweep import sweep as sweep
from .runtime.trials import record as record

__version__: str
