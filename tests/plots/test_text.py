import numpy as np
import pytest
import xarray as xr

import entoscope as es


def passage(tokens):
    coords = {"position": range(len(tokens)), "input_str_token": ("position", np.array(tokens, dtype=object))}
    return xr.DataArray(np.arange(len(tokens)), coords, "position")


def lines(figure):
    words = figure.data[1]
    return ["".join(np.array(words.text)[words.y == y]) for y in np.unique(words.y)]


def test_padded_and_packed_arrays_give_the_same_text(cache):
    padded, packed = (es.activations(cache, "mlp.post", layer=1, neuron=3, packed=p) for p in (False, True))
    for values in (padded, padded.T, packed):
        figure = es.plot_text(values)
        assert lines(figure) == ["&lt;s&gt;" + text for text in ("the cat is at", "a", "the cat and the great")]
        np.testing.assert_array_equal(figure.data[0].marker.color, padded.values[padded.notnull()])
        assert figure.layout.yaxis.ticktext == ("P0 ", "P1 ", "P2 ")


def test_lines_break_between_words_and_after_newlines():
    tokens = ["a" * 15, " bb", "ccc", "\\n", "\\\\n", "d", " " + "e" * 30]
    assert lines(es.plot_text(passage(tokens), line_length=20)) == ["a" * 15, " bbccc\\n", "\\\\nd", f" {'e' * 18}…"]
    assert lines(es.plot_text(passage(list("abcd"))[[0, 1, 3]])) == ["ab … d"]


def test_a_token_with_no_value_is_shown_unshaded():
    values = passage(list("abc")) - 1
    figure = es.plot_text(values.where(values != 0))
    assert lines(figure) == ["abc"] and list(figure.data[0].base) == [0, 2] and figure.data[0].marker.cmin == -1


def test_contexts_have_a_section_for_each_neuron_and_their_peaks_marked():
    tops, around = ("top", "neuron"), ("neuron", "top", "offset")
    contexts = xr.Dataset(
        {
            "value": (tops, [[3.0, 5.0], [2.0, np.nan]]),
            "prompt": (tops, [[4, 1], [0, -1]]),
            "position": (tops, [[0, 7], [2, -1]]),
            "str_token": (around, [[["", "a", "b"], ["c", "d", ""]], [["e", "f", "g"], ["", "", ""]]]),
            "context_value": (around, [[[np.nan, 3, 1], [0, 2, np.nan]], [[1, 5, 1], [np.nan] * 3]]),
        },
        {"offset": [-1, 0, 1], "neuron": [7, 9]},
    )
    figure = es.plot_text(contexts)
    marker = figure.data[0].marker
    assert lines(figure) == ["ab", "cd", "efg"] and marker.color[marker.line.width == 2].tolist() == [3, 2, 5]
    assert (marker.line.width[-3:] == 2).all(), "peaks are drawn over their neighbours"
    assert [each.text for each in figure.layout.annotations] == ["<b>neuron 7</b>", "<b>neuron 9</b>"]
    assert figure.layout.yaxis.ticktext == ("P4  3.00 ", "P0  2.00 ", "P1  5.00 ")
    assert lines(es.plot_text(contexts.isel(neuron=0, top=1))) == ["cd"]


def test_what_cannot_be_shown_is_refused():
    for given, message in [
        (passage(["a"]).to_dataset(name="x"), "Pass one variable"),
        (passage(["a"]).drop_vars("input_str_token"), "no text to show"),
        (passage([""]), "nothing to draw"),
        (passage(["a"] * 101).expand_dims(layer=100), "10,100 tokens"),
        (passage(["\\n"] * 501), "501 lines"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.plot_text(given)
