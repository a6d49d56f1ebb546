import numpy as np

import cumulon as cm

MARKUP = "<img src=x>"


def test_a_matrix_shows_its_shape_and_tiles_and_computes_nothing():
    html = cm.placeholder((100_000, 300), name=MARKUP)._repr_html_()
    assert "100,000 x 300, float64" in html and "<svg" in html and "Tiles" in html
    for odd in (cm.ones(()), cm.ones((0, 3)), cm.linalg.inv(cm.placeholder((10**6, 10**6)))):
        assert "cumulon.Matrix" in odd._repr_html_()


def test_a_program_shows_its_jobs_with_names_as_text():
    A = cm.placeholder((9, 9), name=MARKUP)
    html = cm.Program(Y=cm.tanh(A @ A) @ A)._repr_html_()
    assert "&lt;img src=x&gt;" in html and MARKUP not in html
    assert html.count("<circle") == 2 and html.count("<path") == 1


def test_advice_its_plan_and_a_result_show_themselves(brief_advice):
    assert brief_advice._repr_html_().count("data:image/png") == 2
    plan = brief_advice.plan._repr_html_()
    assert plan.count("<circle") == 11 and f"{brief_advice.transient} of c1.medium" in plan
    result = cm.run(cm.Program(Y=cm.asarray(np.eye(3)) + 1))._repr_html_()
    assert "3 x 3, float64" in result and "<svg" in result
