from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Step
from ui.views.curves import build_confidence_plot, build_loss_plot
from ui.views.rendering import render_template

INITIAL_STEP = Step("bcr-plus", 0, 0, {}, 0.0, {"P(yes)": 1.0})


def create_output(*probabilities):
    return JudgeOutput("", False, {f"Question {index}?": value for index, value in enumerate(probabilities)}, None)


def test_confidence_plot_starts_at_step_zero_and_tracks_p_yes():
    assert build_confidence_plot("bcr-plus", [INITIAL_STEP]).lines[0].points == [(0, 0)]
    assert build_loss_plot([INITIAL_STEP]) is None
    steps = [INITIAL_STEP, Step("bcr-plus", 5, 80, {"anchor": 1.0}, 1.0, {"P(yes)": 0.25})]
    plot = build_confidence_plot("bcr-plus", steps)
    assert plot.lines[0].points == [(0, 0), (50, 75)]
    html = render_template("curves", confidence=plot, is_final=False, object_phrase="the dog", loss=None)
    assert all(text in html for text in ("How sure the model is that it sees the dog", "BCR+, step 5", "25%"))


def test_confidence_of_method_without_p_yes_is_unknown_until_its_file_is_judged():
    steps = [INITIAL_STEP, Step("vip", 4, 80, {"attention": 1.0}, 1.0)]
    assert build_confidence_plot("vip", steps, create_output(0.9)).value is None
    plot = build_confidence_plot("vip", steps, create_output(0.9), create_output(0.1, 0.4))
    assert (plot.value, plot.lines[0].points) == (0.4, [(0, 10), (100, 60)])


def test_loss_plot_uses_log_axis_and_display_labels():
    steps = [Step("bcr", step_number, 3, {"tv": value}, 1.0) for step_number, value in enumerate((100.0, 10.0, 1.0), 1)]
    (line,) = build_loss_plot(steps).lines
    assert (line.label, line.points) == ("roughness of the change", [(10, 0), (20, 50), (30, 100)])
