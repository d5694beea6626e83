//! This crate's parsers, for the fuzzers and the property tests.

use std::ptr;
use std::sync::{Arc, Weak};

use pillion_memory::Span;
use pillion_protocol::fuzzing::{Choices, Parser, accepted, frame_of, texts};
use pillion_protocol::{body, shape, wire};

use super::dlpack::{CUDA, DLDataType, DLTensor, ROCM};
use super::{mapped_file, size_of};
use crate::Response;
use crate::link::{Claim, Granted};
use crate::loan::Loan;

pub const REPLY: Parser = Parser { check: reply, seeds: reply_seeds };
pub const DLPACK: Parser = Parser { check: dlpack, seeds: dlpack_seeds };

pub const MAPS: Parser = Parser {
    check: maps,
    seeds: || {
        texts(&["10000-20000 r-xp 00000000 fe:00 7 /usr/lib/a.so\n\
             7f000-80000 rw-s 00001000 00:1a 42      /dev/shm/a b (deleted)\n"])
    },
};

/// Its outputs lie inline, or in region 1.
fn reply(input: &[u8]) -> bool {
    let message = wire::size_prefixed_root_as_message(input).ok();
    let Some(reply) = message.and_then(|message| message.body_as_infer_reply()) else {
        return false;
    };
    let (region, claim) = (Span::private(256).unwrap(), Claim { link: Weak::new(), id: 1 });
    let regions = [(1, (region.clone(), Arc::new(claim)))].into();
    let granted = Granted { regions, returns: Arc::default() };
    let Some(response) = accepted(Response::decode(reply, &Loan::default(), &granted)) else {
        return false;
    };
    assert_eq!(response.outputs().count(), reply.outputs().map_or(0, |outputs| outputs.len()));
    for ((_, tensor), output) in response.outputs().zip(reply.outputs().iter().flatten()) {
        let (dtype, bytes) = (tensor.dtype(), tensor.as_bytes());
        shape::check_len(dtype, tensor.shape(), bytes.len()).unwrap();
        assert!(bytes.as_ptr().addr().is_multiple_of(dtype.size().unwrap_or(1)));
        if output.extent().is_some() {
            assert!(bytes.as_ptr().addr() - region.as_ptr().addr() + bytes.len() <= region.len());
        }
    }
    true
}

fn reply_seeds() -> Vec<Vec<u8>> {
    let seed = |extent: Option<&wire::Extent>| {
        frame_of(|builder| {
            let args = wire::TensorArgs {
                name: Some(builder.create_string("y")),
                dtype: wire::DType::Int16,
                shape: Some(shape::encode(builder, &[1, 2])),
                extent,
                data: extent.is_none().then(|| builder.create_vector(&[1_u8, 0, 2, 0])),
            };
            let output = wire::Tensor::create(builder, &args);
            let outputs = Some(builder.create_vector(&[output]));
            body!(builder, InferReply, InferReplyArgs { outputs, stats: None, steps: None })
        })
    };
    vec![seed(None), seed(Some(&wire::Extent::new(1, 64, 4)))]
}

fn maps(input: &[u8]) -> bool {
    let (maps, address, size) = (String::from_utf8_lossy(input), 0x7f010, 16);
    let Some((mapping, offset)) = mapped_file::shared_at(&maps, address, size) else {
        return false;
    };
    assert!(mapping.start <= address && address + size <= mapping.end);
    assert_eq!(offset - mapping.offset, address - mapping.start);
    assert!(maps.lines().any(|line| line.ends_with(mapping.path)));
    true
}

fn dlpack(input: &[u8]) -> bool {
    let choices = &mut Choices(input);
    let axes = choices.list(40, |choices| (choices.number(), choices.number()));
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    let (code, bits) = (choices.byte() % 8, choices.pick(&[8, 16, 32, 64, 1, 0]));
    let dtype = DLDataType { code, bits, lanes: choices.pick(&[1, 0, 4]) };
    let [has_shape, has_strides] = [choices.flag(), choices.flag()];
    let mut memory: Vec<u8> = (0..=250).cycle().take(4096).collect();
    let (data, byte_offset) = (memory.as_mut_ptr(), choices.number() as u64);
    let start = memory.len() / 2;
    let tensor = DLTensor {
        data: if choices.below(8) == 7 { ptr::null_mut() } else { data.wrapping_add(start).cast() },
        // These two would load a driver.
        device: [
            Some(choices.below(16) as i32).filter(|&it| it != CUDA && it != ROCM).unwrap_or(1),
            0,
        ],
        rank: if choices.below(8) == 7 { -1 } else { shape.len() as i32 },
        dtype,
        shape: if has_shape { shape.as_ptr() } else { ptr::null() },
        strides: if has_strides { strides.as_ptr() } else { ptr::null() },
        byte_offset,
    };
    // SAFETY: the shape and the strides are null, or have an entry for each axis.
    let Some(described) = accepted(unsafe { tensor.describe() }) else { return false };
    assert!(
        described.shape.iter().map(|&length| length as i128).eq(shape.iter().map(|&it| it.into()))
    );
    let (element, size) =
        (usize::from(bits / 8), size_of(described.dtype, &described.shape).unwrap());
    assert_eq!(described.dtype.size(), Some(element));
    assert_eq!(accepted(described.placement()).is_some(), described.strides.is_none());
    if size > memory.len() {
        return true;
    }

    let element_at = |index: usize| {
        let (mut rest, mut steps) = (index, 0);
        for (&length, &stride) in described.shape.iter().zip(&strides).rev() {
            steps += (rest % length) as i128 * i128::from(stride);
            rest /= length;
        }
        let steps = if has_strides { steps } else { index as i128 };
        let at = start as i128 + i128::from(byte_offset) + steps * element as i128;
        memory.get(usize::try_from(at).ok()?..)?.get(..element)
    };
    if let Some(expected) = (0..size / element).map(element_at).collect::<Option<Vec<_>>>() {
        // SAFETY: each element was just found to lie inside `memory`.
        assert_eq!(unsafe { described.pack() }.unwrap(), expected.concat());
    }
    true
}

/// Dense, transposed and reversed, as int16 on the host.
fn dlpack_seeds() -> Vec<Vec<u8>> {
    let axes: [&[u8]; 3] = [&[2, 2, 3, 3, 1], &[2, 2, 1, 3, 2], &[1, 4, 200]];
    axes.map(|axes| [axes, &[0, 1, 0, 1, 1, 0, 0, 1, 0]].concat()).into()
}
