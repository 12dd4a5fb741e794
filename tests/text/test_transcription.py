from bcr_core.text.transcription import compute_read_fraction, extract_transcription


def test_extract_transcription_strips_lead_in_and_refusal():
    assert extract_transcription('The sign says "Exit".') == "Exit"
    assert extract_transcription("There is no text.") == ""


def test_read_fraction_counts_characters_in_order():
    assert compute_read_fraction("AB 1234", 'It says "AB 1X34".') == 5 / 6


def test_read_fraction_ignores_context_words():
    answer = "A car is parked on a quiet street at night."
    assert compute_read_fraction("ELM STREET", answer) > 0.5
    assert compute_read_fraction("ELM STREET", answer, context_words=["street"]) == 0
