//! Code that the manual only quotes must be the code that is compiled elsewhere.

/// Asserts that `page` has blocks that its doctests ignore, and that each is part of `source`.
fn assert_quotes(page: &str, source: &str) {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let quotes = Vec::from_iter(page.split("```rust,ignore").skip(1));
    assert!(!quotes.is_empty());
    for quote in quotes.iter().flat_map(|rest| rest.split("```").next()) {
        assert!(words(source).contains(&words(quote)), "the source lacks:{quote}");
    }
}

#[test]
fn the_page_on_devices_quotes_the_example() {
    let example = concat!(
        include_str!("../../examples/custom_engine/device.rs"),
        include_str!("../../examples/custom_engine/engine.rs"),
        include_str!("../../examples/custom_engine/operand.rs"),
    );
    assert_quotes(include_str!("../../../docs/devices.md"), example);
}

#[test]
fn the_readme_quotes_the_page_on_training() {
    assert_quotes(include_str!("../../../README.md"), include_str!("../../../docs/training.md"));
}
