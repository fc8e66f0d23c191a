"""JSON logs on standard error, each line stamped with the id of the request it belongs to."""

import logging
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

import msgspec

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_encode = msgspec.json.Encoder(enc_hook=str).encode


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "service": self._service,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **{name: value for name, value in vars(record).items() if name not in _NOT_EXTRA},
        }
        if record.exc_info and record.exc_info[0]:
            # An exception's message may quote a prompt; its type and frames cannot.
            kind, _, frames = record.exc_info
            line["exception"] = "".join(traceback.format_tb(frames)) + kind.__name__
        return _encode(line).decode()


def configure_logging(service: str, level: str) -> None:
    """Log our own packages at `level`, and other libraries from warnings up."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # The logging HOWTO's switches for what no line shows.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    for package in ("eta_gateway", "eta_guards", "eta_service", "eta_worker"):
        logging.getLogger(package).setLevel(level.upper())
