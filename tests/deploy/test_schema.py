"""The chart refuses the names that the gateway does not know, and no others."""

import json

from eta_gateway.policies import FIELDS
from eta_gateway.settings import PREFIX, Settings
from tests.deploy.tools import CHART


def test_the_values_schema_lists_every_setting_and_every_field_of_a_policy():
    known = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    assert set(known["settingName"]["enum"]) == {PREFIX + n.upper() for n in Settings.model_fields}
    assert known["policy"]["properties"].keys() == FIELDS
