import pytest
from PIL import ImageDraw


@pytest.fixture
def measure(cli, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*options, on=("a.tif",), status=0):
        result = cli("measure", *on, "out.csv", *options)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def texts(monkeypatch):
    """Each text that is drawn, with its x and y."""
    drawn = []
    draw = ImageDraw.ImageDraw.text

    def spy(self, at, text, *style):
        drawn.append((text, *map(int, at)))
        draw(self, at, text, *style)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return drawn
