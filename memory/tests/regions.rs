use std::fs::{self, File};
use std::os::fd::AsFd;

use pillion_memory::{Error, Region, Span};

struct Named(String, File);

impl Named {
    fn new(label: &str, bytes: &[u8]) -> Self {
        let name = format!("/pillion-test-{}-{label}", std::process::id());
        let path = format!("/dev/shm{name}");
        fs::write(&path, bytes).unwrap();
        Self(name, File::options().read(true).write(true).open(path).unwrap())
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        fs::remove_file(format!("/dev/shm{}", self.0)).unwrap();
    }
}

#[test]
fn two_mappings_of_a_memfd_share_bytes_at_any_offset() {
    let (file, ours) = Region::create(3 << 12).unwrap();
    let theirs = Region::map_sealed(file.as_fd(), 5001, 4).unwrap();
    ours.write(5001, b"abcd").unwrap();
    assert_eq!(theirs.to_vec(), b"abcd");
    assert!(File::from(file).set_len(0).is_err());
}

#[test]
fn a_region_must_be_sealed_and_lie_inside_its_file() {
    let unsealed = Named::new("unsealed", &[0; 64]);
    assert!(matches!(Region::map_sealed(unsealed.1.as_fd(), 0, 64), Err(Error::NotSealed)));
    for (offset, size) in [(0, 65), (64, 1), (usize::MAX, 2)] {
        let mapped = Region::map_named(&unsealed.0, offset, size);
        assert!(matches!(mapped, Err(Error::OutOfRange { .. })));
    }
}

#[test]
fn a_name_cannot_lead_out_of_shared_memory() {
    for name in ["", "/", "..", "/../x", "a/b", "a\0b"] {
        assert!(matches!(Region::map_named(name, 0, 1), Err(Error::BadName)), "{name:?}");
    }
    let target = Named::new("target", &[0; 64]);
    let link = format!("{}-link", target.0);
    std::os::unix::fs::symlink(format!("/dev/shm{}", target.0), format!("/dev/shm{link}")).unwrap();
    let mapped = Region::map_named(&link, 0, 1);
    fs::remove_file(format!("/dev/shm{link}")).unwrap();
    assert!(matches!(mapped, Err(Error::Os { .. })));
}

#[test]
fn a_shrunk_region_reads_as_zeros_and_stays_broken() {
    let (shrunk, whole) = (Named::new("shrunk", &[7; 1 << 16]), Named::new("whole", &[9; 16]));
    let span = Region::map_named(&shrunk.0, 0, 1 << 16).unwrap();
    let neighbour = Region::map_named(&whole.0, 0, 16).unwrap();
    assert!(span.is_intact());
    shrunk.1.set_len(0).unwrap();
    assert_eq!(span.to_vec(), [0; 1 << 16]);
    shrunk.1.set_len(1 << 16).unwrap();
    assert!(!span.is_intact());
    assert!(neighbour.is_intact() && neighbour.to_vec() == [9; 16]);
}

#[test]
fn a_cut_inside_a_page_is_noticed() {
    let named = Named::new("cut", &[7; 100]);
    let span = Region::map_named(&named.0, 0, 100).unwrap();
    named.1.set_len(50).unwrap();
    assert!(!span.is_intact());
}

#[test]
fn spans_check_every_range() {
    let span = Span::private(6).unwrap();
    span.fill(b"ab").unwrap();
    assert_eq!(span.slice(1, 4).unwrap().to_vec(), b"baba");
    assert!(span.slice(usize::MAX, 2).is_err() && span.slice(7, 0).is_err());
    assert!(
        span.write(5, b"xy").is_err()
            && span.copy_from(&span, pillion_memory::Runs::one(0, 1, 6)).is_err()
    );
    assert!(span.slice(0, 3).unwrap().overlaps(&span.slice(2, 2).unwrap()));
    assert!(!span.slice(0, 3).unwrap().overlaps(&span.slice(3, 2).unwrap()));
    assert!(!span.overlaps(&span.slice(3, 0).unwrap()));
}

#[test]
fn whole_pages_of_sealed_regions_are_joined_with_no_copy() {
    let page = rustix::param::page_size();
    let [first, second] = [1, 2].map(|byte| {
        let (_file, region) = Region::create(4 * page).unwrap();
        region.fill(&[byte]).unwrap();
        region
    });
    let pieces = [second.slice(page, 2 * page).unwrap(), first.slice(3 * page, 5).unwrap()];
    let joined = Span::side_by_side(&pieces).unwrap();
    first.write(3 * page + 4, &[9]).unwrap();
    drop((first, second, pieces));
    assert_eq!(joined.to_vec(), [vec![2; 2 * page], vec![1, 1, 1, 1, 9]].concat());

    let (_file, sealed) = Region::create(4 * page).unwrap();
    let named = Named::new("pages", &vec![0; page]);
    for unfit in [
        sealed.slice(1, page).unwrap(),
        sealed.slice(0, page - 1).unwrap(),
        sealed.slice(0, 0).unwrap(),
        Region::map_named(&named.0, 0, page).unwrap(),
        Span::private(page).unwrap(),
    ] {
        assert!(Span::side_by_side(&[unfit, sealed.clone()]).is_none());
    }
    assert!(Span::side_by_side(&[sealed.clone(), sealed]).is_some());
}
