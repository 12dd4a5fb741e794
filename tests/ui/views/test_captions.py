from ui.views import captions


def test_add_ellipsis_marks_only_truncated_captions():
    assert captions.add_ellipsis("A dog. It is on a,") == "A dog. It is on a\N{NO-BREAK SPACE}…"
    assert captions.add_ellipsis('It says "stop." ') == 'It says "stop."'


def test_extract_excerpt_splits_at_word_boundary_and_includes_target():
    def get_excerpt_text(caption):
        return "".join(span for span, _ in captions.extract_excerpt(caption, ("dog",))).replace(
            "\N{NO-BREAK SPACE}", " "
        )

    assert get_excerpt_text("A park. It is green.") == "A park."
    assert get_excerpt_text("A park. A dog runs. It is green.") == "… A dog runs."
    assert get_excerpt_text("meadows " * 20) == "meadows " * 12 + "…"
    assert get_excerpt_text("") == ""


def test_captions_identify_target_invented_and_lost_objects():
    spans = captions.highlight_mentions("A man with a hot dog and a kite.", ("person", "dog"), ("kite",))
    assert [span for span in spans if span[1]] == [("man", "target"), ("kite", "new")]
    assert captions.list_lost_objects("A man with a cat on a bench.", "A bench.", ["person"]) == ["cat"]
