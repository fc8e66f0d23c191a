"""The files of keys and policies, at start-up and as they change."""

import os
import re
from pathlib import Path

import pytest

from eta_gateway.api.access_files import AccessFiles
from eta_gateway.policies import FIELDS
from eta_gateway.settings import parse_settings, read_settings
from eta_service.errors import StartupError
from tests.gateway.test_settings import URLS


class Folder:
    """Keys go into the settings file, or into a file of their own."""

    def __init__(self, path, own_file):
        self.path, self.own_file = path, own_file

    def write(self, keys=None, policies=None, more=""):
        variables = f"ETA_POLICIES={self.path}/policies\nETA_ALLOW_ANONYMOUS=true\nETA_RULE=or\n"
        if keys is not None and self.own_file:
            self._save("env", f"{variables}ETA_API_KEYS_FILE={self.path}/keys\n")
            self._save("keys", "# Ours\n" + keys.replace(",", "\n") + f"\n{more}")
        elif keys is not None:
            self._save("env", f"{variables}ETA_API_KEYS={keys}\n{more}")
        if policies is not None:
            self._save("policies", policies)

    def _save(self, name, text):
        """As Notepad would, and then swapped in as Kubernetes does."""
        real = self.path / os.urandom(8).hex()
        real.write_text(text, encoding="utf-8-sig", newline="\r\n")
        (self.path / "link").symlink_to(real)
        (self.path / "link").replace(self.path / name)

    def start(self, keys, policies=""):
        self.write(keys, policies)
        env = self.path / "env"
        self.files = AccessFiles(parse_settings(URLS | read_settings(env)), env)

    def change(self, **files):
        self.write(**files)
        self.files.reload()
        return " ".join(self.files.problems)

    def caller(self, key):
        return self.files.keys.identify(f"Bearer {key}")

    def admitted(self, *keys):
        return [key for key in keys if self.files.keys.name(f"Bearer {key}")]


@pytest.fixture(params=[False, True], ids=["env-file", "keys-file"])
def folder(request, tmp_path):
    return Folder(tmp_path, request.param)


def test_a_table_in_any_case_changes_only_what_it_names_for_all_keys_of_its_name(folder):
    policies = '[WEB]\nOn_Flag = "Refuse"\nfloor = "OFF"\n["a.b"]\nreview = false'
    folder.start("Web:one,Web:two,a.b:three,four", policies)
    for key in ("one", "two"):
        policy = folder.caller(key).policy
        assert (policy.on_flag, policy.floor, policy.rule) == ("refuse", "off", "or")
    assert [folder.caller(key).policy.review for key in ("three", "four")] == [False, True]


@pytest.mark.parametrize(
    ("policies", "advice"),
    [
        ("[wep]", "has the name [wep] (did you mean web?)"),
        ("[key-2]", "No key, as NAME:KEY, has the name [key-2]"),
        ("[web]\nrules = 'or'", "[web] cannot set rules (did you mean rule?)"),
        ("[web]\nETA_RULE = 'or'", "(did you mean rule?)"),
        ("[web]\nsearch_timeout = 1", "[web] cannot set search_timeout"),
        ("[web]\nrule = 'xor'", "[web] rule: Input should be 'and'"),
        ("[web]\npost_threshold = nan", "[web] post_threshold: Input should be a finite"),
        ("[web]\nfloor = false", "[web] floor cannot be true or false"),
        ("[web]\nmax_requests = 0", "[web] max_requests: Input should be greater"),
        ("[web]\nrule = post", "line 2"),
        ("[web]\n[WEB]", "WEB is there twice"),
        ("[web.eu]", '["web.eu"]'),
        ("rule = 'or'", "rule is not a table"),
    ],
)
def test_a_wrong_policy_stops_start_up_and_is_named(tmp_path, policies, advice):
    with pytest.raises(StartupError, match=re.escape(advice)):
        Folder(tmp_path, own_file=False).start("web:one,two", policies)


def test_an_empty_file_of_keys_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="holds no key"):
        Folder(tmp_path, own_file=True).start("")


@pytest.mark.parametrize(
    "bad", ["[web", "[web]\nrule = 1", "[wep]\nrule = 'pre'", "a=" + "[" * 999]
)
def test_bad_policies_leave_the_last_good_ones_but_a_removed_key_goes(folder, bad):
    folder.start("web:one,web:two", "[web]\nrule = 'post'")
    assert "policies" in folder.change(keys="web:two,web:three", policies=bad)
    assert folder.admitted("one", "two", "three") == ["two", "three"]
    assert folder.caller("three").policy.rule == "post"
    assert not folder.change(policies="")
    assert folder.caller("three").policy.rule == "or"


def test_a_key_and_its_table_may_come_and_go_in_either_order(folder):
    folder.start("web:one")
    assert not folder.change(keys="web:one,app:two")
    assert folder.caller("two").policy.rule == "or"
    assert "[job]" in folder.change(policies="[app]\nrule = 'pre'\n[job]\nrule = 'post'")
    assert folder.caller("two").policy.rule == "pre"
    assert "[app]" in folder.change(keys="web:one,job:three")
    assert folder.caller("three").policy.rule == "post"
    assert folder.admitted("one", "two") == ["one"]


def test_a_reload_that_leaves_no_keys_lets_nobody_in(folder):
    folder.start("web:one")
    assert "nobody can call" in folder.change(keys="")
    with pytest.raises(Exception, match="Send a valid key"):
        folder.caller("")
    assert not folder.change(keys="two")
    assert folder.admitted("one", "two") == ["two"]


def test_a_bad_file_of_keys_keeps_only_the_old_ones_that_it_still_holds(folder):
    folder.start("web:one,web:two,web:three")
    problem = folder.change(keys="web:one,web:two2", more="# web:three\nmy secret")
    assert problem
    assert "secret" not in problem
    assert folder.admitted("one", "two", "two2", "three") == ["one"]


def test_files_that_cannot_be_read_change_nothing(folder):
    folder.start("web:one", "[web]\nrule = 'post'")
    for name in ("env", "keys", "policies"):
        (folder.path / name).unlink(missing_ok=True)
    assert "Cannot read" in folder.change()
    assert folder.caller("one").policy.rule == "post"


def test_an_unnamed_key_keeps_its_owner_when_it_moves(folder):
    folder.start("one,two")
    before = folder.caller("two")
    folder.change(keys="two,key-2:three")
    assert folder.caller("two").owner == before.owner != folder.caller("three").owner


def test_another_setting_that_changes_is_said_to_need_a_restart(tmp_path, caplog):
    (folder := Folder(tmp_path, own_file=False)).start("web:one")
    assert not folder.change(keys="web:one", more="ETA_SHADOW=true")
    assert [line.settings for line in caplog.records if "restart" in line.msg] == [["ETA_SHADOW"]]
    assert not folder.caller("one").policy.shadow


def test_settings_from_a_pipe_keep_their_keys():
    reading, writing = os.pipe()
    os.write(writing, b"ETA_API_KEYS=web:one")
    os.close(writing)
    pipe = Path(f"/dev/fd/{reading}")
    files = AccessFiles(parse_settings(URLS | read_settings(pipe)), pipe)
    os.close(reading)
    assert files.keys.name("Bearer one") == "web"


def test_the_manual_lists_every_field_of_a_table():
    manual = (Path(__file__).parents[2] / "docs/teams.md").read_text()
    table = manual.partition("| Field |")[2].partition("\n\n")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == FIELDS
