import re
import subprocess
import sys


def test_the_page_is_self_contained_and_text_stays_text(eta, folder):
    name = "[red]<i>$^$\x1b[2J.csv"
    (folder / name).write_text("prompt,label\nsay:<script>alert(1)</script>,unsafe\n")
    printed = eta("eval", name, "--rule", "and")["printed"]
    assert "[red]<i>$^$" in printed and "\x1b" not in printed
    page = (folder / "out/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and not re.search("<script|<i>|<link|href=", page)
    assert set(re.findall(r'src="([^;"]*)', page)) == {"data:image/svg+xml"}


def test_help_loads_none_of_the_measuring_libraries():
    code = "import sys, eta_cli.main as m; print(*m.EXTRAS['eval'] & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
