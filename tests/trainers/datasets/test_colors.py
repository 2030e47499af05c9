import pytest

from trainers.datasets import colors


def everything(data):
    rgb = data.train_rgb.tolist() + data.test_rgb.tolist()
    return dict(zip(data.train_names + data.test_names, rgb, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "name,red,green,blue\r\nsky blue,0,136,255\r\nfacade,17,34,51\r\n",
        "My colours\nB;G;R;Name;Note\n255,0;136;0;Sky  Blue;x\n51;34;17;FACADE;y\n",
        "sky blue,0,136,255\nfacade,1.7E+01,34,51\n",
        "0\t136\t255\tsky blue\n17\t34\t51\tfacade\n",
        "# License: CC0\nsky blue\t#0088ff\t\nfacade\t#112233\t\n",
        "#08f,sky blue\n#112233,facade\n",
        "colour,hex\nsky blue,0088FF\nfacade,112233\n",
    ],
)
def test_layouts_give_the_same_colours(write, text):
    data = colors.load(write(text))
    assert everything(data) == {"sky blue": [0, 136, 255], "facade": [17, 34, 51]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,1,2,3\nb,1,2,256\n", ":2: '256' is not a channel"),
        ("a,0.5,0,1\nb,1,2,3\n", ":1: '0.5' is not a channel"),
        ("a,#112233\nb,#11223\n", ":2: '#11223' is not a colour"),
        ("a,1,2,3\n,1,2,3\n", ":2: this colour has no name"),
        ("name,h,s,v\na,1,2,3\n", "cannot tell which column"),
        ("a,1,2,3\n", "too few"),
    ],
)
def test_a_wrong_colour_is_refused_with_its_line(write, refusal, text, cause):
    assert cause in refusal(colors.load, write(text))


def test_the_split_ignores_order_and_keeps_a_repeated_name_on_one_side(write):
    rows = [f"shade {i % 30},{i},0,0" for i in range(60)]
    forward, backward = (colors.load(write("\n".join(r))) for r in [rows, rows[::-1]])
    assert len(forward.test_names) == 6
    assert set(forward.test_names) == set(backward.test_names)
    assert not set(forward.test_names) & set(forward.train_names)


def test_the_default_is_the_css_names():
    named = everything(colors.load(None))
    assert (len(named), named["rebeccapurple"]) == (148, [0x66, 0x33, 0x99])


def test_real_files_lose_no_colour(real_data):
    data = colors.load(real_data / "colorbot")
    assert (len(data.train_names), len(data.test_names)) == (1166, 100)
    named = everything(colors.load(real_data / "xkcd" / "rgb.txt"))
    assert (len(named), named["purple"]) == (949, [0x7E, 0x1E, 0x9C])


def test_a_name_is_the_same_however_its_accents_are_stored(write):
    data = colors.load(write("Cafe\u0301,1,2,3\n#1 fan,4,5,6\nred,9,0,0\n"))
    assert set(everything(data)) == {colors.normalize("CAFE\u0301"), "#1 fan", "red"}
    assert colors.normalize("CAFE\u0301") == "caf\u00e9"
