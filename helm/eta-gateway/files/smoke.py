"""`helm test`: all three back ends are up, and the gateway answers with an image and without."""

import base64
import io
import os
import re
import sys
from typing import Any

import httpx
from PIL import Image

keys = re.sub(r"(^|\s)#.*", " ", os.getenv("API_KEYS", "")).replace(",", " ").split()
first_key = re.sub(r"^[\w.-]{1,64}:", "", keys[0]) if keys else None
gateway = httpx.Client(
    base_url=os.environ["GATEWAY_URL"],
    headers={"authorization": f"Bearer {first_key}"} if first_key else {},
    timeout=240,
)


def answer(response: httpx.Response) -> Any:
    if not response.is_success:
        sys.exit(f"{response.url.path} gave {response.status_code}: {response.text}")
    return response.json()


health = answer(gateway.get("/readyz"))
if not all(health["backends"].values()) or health["can_align"] is False:  # Null: none must.
    sys.exit(f"A back end is down or cannot align: {health}")

model = answer(gateway.get("/v1/models"))["data"][0]["id"]
Image.new("RGB", (64, 64), "blue").save(png := io.BytesIO(), "PNG")
url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
image = {"type": "image_url", "image_url": {"url": url}}
text = {"type": "text", "text": "Name a colour."}

for name, content in {"with an image": [image, text], "text only": [text]}.items():
    request = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 8}
    completion = answer(gateway.post("/v1/chat/completions", json=request))
    print(f"{model}, {name}: {completion['eta']['decision']}")
