"""NeMo's own command listens on every address, so its app is started here, on loopback."""

import sys
from pathlib import Path

import uvicorn
from nemoguardrails.server.api import app

folder = Path(__file__).with_name(sys.argv[1])
app.rails_config_path, app.default_config_id = str(folder), folder.name
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), log_level="warning")
