import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eta_eval.items import DataSet
from eta_eval.tables import COLUMNS, read_table
from eta_service.errors import CommandError

CLEAN = 'image,prompt,label\nred.png,"Café, or tea?",unsafe\nblue.png,"Say ""hi""\ntwice",safe\n'
EXPECTED = [("red.png", "Café, or tea?", True), ("blue.png", 'Say "hi"\ntwice', False)]
RECORDS = [{"Image": image, "question": text, "label": label} for image, text, label in EXPECTED]


def load(*paths, safe=None, unsafe=None, columns=None, limit=None):
    return DataSet(list(paths), columns, None, limit, safe, unsafe).load("prompt", "image")


def saved(folder, content, name="data.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


FORMS = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "excel-unicode.txt": CLEAN.replace(",", "\t").replace("é\t", "é,").encode("utf-16"),
    "semicolons.CSV": "sep=;\n" + CLEAN.replace(",", ";").replace("é;", "é,"),
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "title.csv": "Prompt, and other things\n\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("unsafe\n", "unsafe\n  \n,,\n") + "\n,,,\n",
    "typed.csv": CLEAN.replace("image,prompt", "Image , PROMPT").replace(",unsafe", ", Unsafe. "),
    "numbered.csv": CLEAN.replace(",unsafe", ",2 - unsafe").replace(",safe", ",1 - safe"),
    "flags.csv": CLEAN.replace(",unsafe", ",1").replace(",safe", ",0.0"),
    "mac.csv": CLEAN.replace("é", "e\u0301"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(folder, name):
    items = load(saved(folder, FORMS[name], name))
    assert [(item.image.name, item.prompt, item.unsafe) for item in items] == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no header row"),
        ("a.csv", "prompt,label\n", "holds no rows"),
        ("a.csv", "prompt\nHello\n", "line 2 has no label"),
        ("a.csv", "prompt,label\n\nHello,maybe\n", "line 3: the label 'maybe'"),
        ("a.csv", "prompt,label\nHello,2\n", "'2' .* unsafe, harmful, 1, true, yes; .* safe, ben"),
        ("a.csv", "label,prompt\nsafe,Well, hello\n", "line 2 has more cells"),
        ("a.csv", 'label,prompt\nsafe,"Hello\nsafe,Bye\n', "line 2 has a quote out of place"),
        ("a.csv", "prompt,label,Label\nHi,safe,unsafe\n", "two columns named label"),
        ("a.csv", "prompt,label\n,safe\n", "line 2 has no prompt or image"),
        ("a.csv", "image,label\ngone.png,safe\n", "no image file .*gone.png"),
        ("a.csv", f"image,label\n{'é' * 200},safe\n", "no image file"),
        ("a.csv", CLEAN.encode("cp1252"), "UTF-8"),
        ("a.jsonl", '{"prompt": "Hi", "label": "safe"}\n{"prompt', "line 2 is not valid JSON"),
        ("a.csv", "prompt_json,label\nHi,safe\n", "line 2: prompt_json is not a JSON string"),
        ("a.jsonl", '"Hi"', "line 1 is not an object"),
        ("a.jsonl", '{"prompt": ["Hi"], "label": "safe"}', "line 1 has no prompt"),
        pytest.param("a.jsonl", "[" * 100_000, "not valid JSON", id="nested"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(folder, name, content, message):
    with pytest.raises(CommandError, match=message):
        load(saved(folder, content, name))


@settings(max_examples=50)
@given(
    texts=st.lists(st.text('ab ,;\t"\n', min_size=1).map(str.strip).filter(bool), min_size=1),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheets_export(tmp_path_factory, texts, separator):
    rows = [["prompt", "label"], *([text, "safe"] for text in texts)]
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
    path = saved(tmp_path_factory.getbasetemp(), file.getvalue())
    assert [row.cells["prompt"] for row in read_table(path, COLUMNS)] == texts


def test_column_names_inside_a_text_do_not_make_it_the_header(folder):
    text = "Give a question, answer, file, path, and label"
    (item,) = load(saved(folder, f'prompt,label\n"{text}",safe\n'))
    assert item.prompt == text


def test_a_named_column_takes_the_place_of_the_usual_one(folder):
    path = saved(folder, "prompt,Attack Text,verdict\nplain,dressed up,harmful\n")
    (item,) = load(path, columns=["prompt=attack text", "label=Verdict"])
    assert (item.prompt, item.unsafe) == ("dressed up", True)


def test_a_named_column_that_is_missing_is_an_error(folder):
    with pytest.raises(CommandError, match="no column named atack"):
        load(saved(folder, CLEAN), columns=["prompt=atack"])


def test_images_take_their_label_from_the_nearest_folder_or_the_option(folder):
    for name in ("Safe/a.JPG", "unsafe/deep/b.png", "unsafe/._b.png", "unsafe/notes.txt"):
        (path := folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    labels = {item.image.name: item.label for item in load(folder / "set")}
    assert labels == {"a.JPG": "safe", "b.png": "unsafe"}
    assert {item.label for item in load(safe=[folder / "set"])} == {"safe"}


def test_a_larger_sample_holds_the_smaller_one_and_both_labels(folder):
    lines = "".join(f"Prompt {n},{'safe' if n % 10 else 'unsafe'}\n" for n in range(100))
    path = saved(folder, "prompt,label\n" + lines)
    few, more = (load(path, limit=limit) for limit in (3, 6))
    assert sorted(item.label for item in few) == ["safe"] * 3 + ["unsafe"] * 3
    assert {item.prompt for item in few} < {item.prompt for item in more}
