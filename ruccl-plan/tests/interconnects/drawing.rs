use ruccl_plan::{Collective, PlanError, algorithms};

#[test]
fn there_is_an_arrow_for_each_message_and_a_dashed_one_between_nodes() {
    let picture = algorithms::hierarchical(Collective::AllReduce, 2, 8).unwrap().to_svg().unwrap();
    let (inside, between) = (2 * 7 * 16, 2 * 16);
    assert_eq!(picture.matches(r#"class="message""#).count(), inside + between);
    assert_eq!(picture.matches("stroke-dasharray").count(), between);
    for label in [">node 1<", ">rank 15<", ">step 15<", ">+15<"] {
        assert!(picture.contains(label), "no {label}");
    }
}

#[test]
fn a_step_that_collects_and_then_delivers_has_two_columns() {
    let picture = algorithms::direct(Collective::AllReduce, 3).unwrap().to_svg().unwrap();
    let (collecting, delivering) = picture.split_once(">step 0b<").unwrap();
    assert!(collecting.contains(">step 0a<") && collecting.contains(">+2<"));
    assert!(delivering.contains(">1<") && !delivering.contains(">+"));
}

#[test]
fn a_name_stays_text() {
    let mut schedule = algorithms::ring(Collective::AllGather, 1).unwrap().into_schedule();
    schedule.spec.name = "</text><script>&\u{1}".to_owned();
    let picture = schedule.verify().unwrap().to_svg().unwrap();
    assert!(picture.contains("&lt;/text&gt;&lt;script&gt;&amp;\u{fffd}"));
    assert!(!picture.contains("<script") && !picture.contains('\u{1}'));
}

#[test]
fn a_picture_too_large_to_read_is_refused() {
    for (collective, ranks) in
        [(Collective::Broadcast { root: 0 }, 257), (Collective::AllReduce, 200)]
    {
        let refusal = algorithms::ring(collective, ranks).unwrap().to_svg();
        assert!(matches!(refusal, Err(PlanError::TooLarge { .. })), "{collective}");
    }
}
