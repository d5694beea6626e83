//! tests/python/test_frigate.py has the boxes of each type of model.

use pillion_tensor::Layout;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

const SIZE: Size = Size { height: 32, width: 32 };

fn tensor(dtype: DType, shape: &[usize], numbers: impl Iterator<Item = f64>) -> Tensor {
    let layout = Layout::new(dtype, shape);
    let numbers = numbers.chain(std::iter::repeat(0.0)).take(layout.elements());
    let bytes: Vec<_> = numbers.flat_map(|number| values::encode(dtype, number)).collect();
    Tensor::from_bytes(layout, &bytes).unwrap()
}

/// Each row is a centre, a size, and the scores of two classes.
fn scores(dtype: DType, rows: &[[f64; 6]]) -> Vec<f32> {
    let output = tensor(dtype, &[1, 64, 6], rows.as_flattened().iter().copied());
    ModelType::YoloGeneric.decode(&[output], SIZE).unwrap().iter().map(|it| it.score).collect()
}

#[test]
fn each_type_has_its_own_row() {
    assert!(MODEL_TYPES.iter().enumerate().all(|(at, &(it, ..))| it as usize == at));
}

#[test]
fn a_box_suppresses_worse_ones_that_overlap_it_and_no_others() {
    let rows = [
        [10.0, 10.0, 8.0, 8.0, 0.75, 0.0],
        // It shares 5/11 with the first.
        [13.0, 10.0, 8.0, 8.0, 0.0, 0.625],
        // This shares 1/3 with the first, and more only with one that has gone.
        [14.0, 10.0, 8.0, 8.0, 0.5, 0.0],
        // Neighbours in the far corner, which only touch.
        [28.0, 30.0, 2.0, 2.0, 1.0, 0.0],
        [30.0, 30.0, 2.0, 2.0, 0.875, 0.0],
        [2.0, 20.0, 2.0, 2.0, 0.375, 0.0],
        [f64::NAN, 20.0, 2.0, 2.0, 1.0, 0.0],
    ];
    for dtype in [DType::Float32, DType::Float16] {
        assert_eq!(scores(dtype, &rows), [1.0, 0.875, 0.75, 0.5]);
    }
}

#[test]
fn only_the_twenty_best_are_kept() {
    let row = |at| [f64::from(at), 1.0, 1.0, 1.0, 0.5 + f64::from(at) / 64.0, 0.0];
    let rows: Vec<_> = (0..30).map(row).collect();
    let best: Vec<_> = rows[10..].iter().rev().map(|row| row[4] as f32).collect();
    assert_eq!(scores(DType::Float32, &rows), best);
}

fn shapes() -> impl Strategy<Value = Vec<Vec<usize>>> {
    let fitting = select(vec![
        vec![vec![1, 21, 6]],
        vec![vec![1, 18, 4, 4], vec![1, 18, 2, 2], vec![1, 18, 1, 1]],
        vec![vec![21, 7]],
        vec![vec![1, 21, 4], vec![1, 21, 2]],
        vec![vec![1, 21], vec![1, 21, 4], vec![1, 21]],
    ]);
    let shape = prop::collection::vec(select(vec![0, 1, 1, 1, 2, 4, 7, 18]), 0..5);
    prop_oneof![fitting, prop::collection::vec(shape, 0..5)]
}

proptest! {
    #[test]
    fn any_outputs_give_an_error_or_finite_boxes_in_order(
        shapes in shapes(),
        numbers in prop::collection::vec(prop_oneof![8 => 0.0..2.0, 1 => prop::num::f64::ANY], 1..50),
    ) {
        let output = |shape: &Vec<_>| tensor(DType::Float32, shape, numbers.iter().copied().cycle());
        let outputs: Vec<_> = shapes.iter().map(output).collect();
        for found in MODEL_TYPES.iter().filter_map(|(it, ..)| it.decode(&outputs, SIZE).ok()) {
            prop_assert!(found.len() <= MOST_DETECTIONS);
            prop_assert!(found.is_sorted_by(|one, next| one.score >= next.score));
            prop_assert!(found.iter().flat_map(|it| it.area.corners()).all(f32::is_finite));
        }
    }
}
