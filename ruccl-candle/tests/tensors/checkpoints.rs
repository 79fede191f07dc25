//! Checkpoints go from any layout to any other, and no failure harms the last one.

use std::fs;
use std::path::Path;

use candle_core::{DType, Result};
use candle_nn::{Optimizer, ParamsAdamW};
use ruccl_candle::{AdamW, to_ruccl_error};
use ruccl_inprocess::testing::try_every_fault;
use ruccl_inprocess::{Comm, Communicator, World};

use crate::training::{Axes, Network, parameters, size};
use crate::{elements, on_ranks, random};

fn start(comm: &Comm, axes: Axes<'_>) -> Result<(Network, AdamW)> {
    let network = Network::new(comm, axes)?;
    let optimizer =
        AdamW::new(network.parameters.all_vars()?, ParamsAdamW { lr: 0.02, ..Default::default() })?;
    Ok((network, optimizer))
}

/// Takes `steps` steps, perhaps `from` a checkpoint, saves one, and returns the losses.
fn train(axes: Axes<'_>, from: Option<&Path>, steps: usize, to: &Path) -> Vec<f64> {
    let on_rank = |comm: &Comm| {
        let (network, mut optimizer) = start(comm, axes)?;
        from.map(|path| network.parameters.load(path, &mut optimizer)).transpose()?;
        let losses = (0..steps).map(|_| network.step(&mut optimizer, 1)).collect::<Result<_>>()?;
        network.parameters.save(to, &optimizer).map(|()| losses)
    };
    on_ranks(size(axes), on_rank).remove(0)
}

#[test]
fn a_checkpoint_passes_through_every_layout_unchanged_and_resumes_in_each() {
    let folder = tempfile::tempdir().unwrap();
    let [first, copy, resumed, straight] =
        ["a", "b", "c", "d"].map(|name| folder.path().join(name));
    let saving: Axes<'_> = &[("shard", 2), ("tensor", 2), ("pipeline", 2)];
    let losses = train(saving, None, 5, &straight);
    train(saving, None, 2, &first);
    let layouts: [Axes<'_>; 4] =
        [&[], &[("data", 2), ("pipeline", 3)], &[("tensor", 3), ("shard", 3)], saving];
    for axes in layouts {
        train(axes, Some(&first), 0, &copy);
        assert!(fs::read(&copy).unwrap() == fs::read(&first).unwrap(), "{axes:?}");
        let later = train(axes, Some(&first), 3, &resumed);
        assert!(
            later.iter().zip(&losses[2..]).all(|(a, b)| (a - b).abs() < 1e-4),
            "{later:?} {losses:?}"
        );
    }
    assert!(fs::read(&resumed).unwrap() == fs::read(&straight).unwrap());
}

/// `version_1.safetensors` is what the first version of the format wrote for this model after one step,
/// with a gradient of 2 everywhere.
#[test]
fn the_first_version_of_the_format_loads() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tensors/version_1.safetensors");
    on_ranks(2, |comm| {
        let parameters = parameters(comm, &[("shard", 2)])?;
        let layer = parameters.layer("layer", |vb| vb.get((3, 2), "weight"))?;
        let vars = parameters.all_vars()?;
        let settings =
            ParamsAdamW { lr: 0.5, beta1: 0.5, beta2: 0.75, eps: 0.0, weight_decay: 0.0 };
        let mut optimizer = AdamW::new(vars, settings)?;
        parameters.load(&path, &mut optimizer)?;
        assert_eq!((parameters.steps(), elements(&layer.module()?)), (1, vec![-0.5; 6]));
        // The stored first moment is 1, which this gradient cancels.
        optimizer.step(&parameters.backward(&layer.module()?.neg()?.sum_all()?, 1)?)?;
        assert_eq!(elements(&layer.module()?), [-0.5; 6]);
        Ok(())
    });
}

#[test]
fn a_rank_that_fails_anywhere_in_a_save_leaves_a_whole_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let save = |comm: &Comm, seed| {
        let parameters = parameters(comm, &[("shard", 3)])?.with_seed(seed);
        parameters.layer("", |vb| candle_nn::linear(2, 4, vb))?;
        parameters.save(&path, &())
    };
    let [new, old] = [1, 0].map(|seed| {
        on_ranks(3, |comm| save(comm, seed));
        fs::read(&path).unwrap()
    });
    let mut kept = [0; 2];
    let program = |comm: Comm| {
        // Every run begins with the old checkpoint.
        if comm.rank() == 0 {
            fs::write(&path, &old).unwrap();
        }
        save(&comm, 1).map_err(to_ruccl_error)
    };
    try_every_fault(&World::cpu(3), program, |fault, results| {
        let found = fs::read(&path).unwrap();
        assert!(found == new || found == old && results.iter().all(|it| it.is_err()), "{fault:?}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "{fault:?}");
        kept[usize::from(found == new)] += 1;
        Ok(())
    })
    .unwrap();
    assert!(kept[0] > 50 && kept[1] > 0, "{kept:?}");
}

/// It runs itself with a limit on the size of files. `SMALL_DISK` can name a folder with room for 16 to 32 KiB.
#[test]
#[cfg(unix)]
fn a_full_disk_fails_every_rank_and_leaves_the_last_checkpoint() {
    let Some(folder) = std::env::var_os("SMALL_DISK") else {
        let folder = tempfile::tempdir().unwrap();
        let mut command = std::process::Command::new("sh");
        command.args(["-c", "trap '' XFSZ; ulimit -f 32; exec \"$0\" a_full_disk"]);
        let output = command
            .arg(std::env::current_exe().unwrap())
            .env("SMALL_DISK", folder.path())
            .output()
            .unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains(" 1 passed"),
            "{output:?}"
        );
    };
    let path = Path::new(&folder).join("checkpoint");
    on_ranks(2, |comm| {
        let parameters = parameters(comm, &[("shard", 2)])?;
        parameters.layer("", |vb| candle_nn::linear(60, 60, vb))?;
        let optimizer = AdamW::new(parameters.all_vars()?, Default::default())?;
        parameters.save(&path, &())?;
        let before = fs::read(&path)?;
        let error = parameters.save(&path, &optimizer).unwrap_err().to_string();
        assert!(error.contains("cannot save") && error.contains("os error"), "{error}");
        comm.barrier().unwrap();
        assert!(fs::read(&path)? == before && fs::read_dir(&folder)?.count() == 1);
        Ok(())
    });
}

#[test]
fn a_bad_file_is_the_same_error_on_every_rank_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let axes: Axes<'_> = &[("pipeline", 2), ("shard", 2)];
    train(axes, None, 1, &at("good"));
    train(axes, None, 2, &at("later"));
    let good = fs::read(at("good")).unwrap();
    let edited = |old: &str, new: &str| {
        let start = good.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
        [&good[..start], new.as_bytes(), &good[start + old.len()..]].concat()
    };
    let files = [
        (good[..good.len() - 1].to_vec(), "it is cut short"),
        (good[..100].to_vec(), "it is cut short"),
        (Vec::new(), "its 0 bytes do not begin with a header"),
        (b"version https://git-lfs.example/spec/v1\n".to_vec(), "it is not a safetensors file"),
        ([&good[..], b"\n"].concat(), "1 bytes follow its tensors"),
        (edited("checkpoint\":\"1", "checkpoint\":\"2"), "has the version \"2\""),
        (edited("ruccl.checkpoint", "other.checkpoint"), "not a checkpoint; use `load_weights`"),
        (edited("\"2.gain", "\"9.gain"), "it has no \"2.gain\""),
        (edited("[7,5]", "[5,7]"), "is [5, 7] x f32, and the model's is [7, 5] x f32"),
    ];
    files
        .iter()
        .enumerate()
        .for_each(|(index, file)| fs::write(at(&index.to_string()), &file.0).unwrap());
    on_ranks(4, |comm| {
        let (network, mut optimizer) = start(comm, axes)?;
        let weights =
            || Vec::from_iter(network.parameters.all_vars().unwrap().iter().map(|it| elements(it)));
        let before = weights();
        let cases = files.iter().enumerate().map(|(index, file)| (index.to_string(), file.1));
        let own = if comm.rank() == 3 { "later" } else { "good" };
        let others = [
            ("missing", "No such file"),
            ("", "it is not a file"),
            (own, "disagree on the contents of the file"),
        ];
        for (name, words) in cases.chain(others.map(|(name, words)| (name.to_owned(), words))) {
            let error = network.parameters.load(at(&name), &mut optimizer).unwrap_err().to_string();
            assert!(
                error.contains(words) && error.contains(folder.path().to_str().unwrap()),
                "{error}"
            );
        }
        let error = network.parameters.load(at("good"), &mut ()).unwrap_err();
        assert!(error.to_string().contains("which this model or optimiser lacks"), "{error}");
        assert!(weights() == before && network.parameters.steps() == 0);

        let error = network.parameters.save(at("3"), &()).unwrap_err();
        assert!(error.to_string().contains("something other than a whole checkpoint"), "{error}");
        assert!(network.parameters.save(at("missing/file"), &()).is_err());
        Ok(())
    });
    assert_eq!(fs::read(at("3")).unwrap(), files[3].0);
}

#[test]
fn weights_of_another_float_type_are_converted() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    random((5, 2), 0).to_dtype(DType::BF16).unwrap().save_safetensors("x", &file).unwrap();
    on_ranks(3, |comm| {
        let parameters = parameters(comm, &[("shard", 3)])?;
        let layer = parameters.layer("", |vb| vb.get((5, 2), "x"))?;
        parameters.load_weights(&file)?;
        assert_eq!(elements(&layer.module()?), elements(&random((5, 2), 0)));
        Ok(())
    });
}

#[test]
#[cfg(unix)]
fn a_save_follows_a_link_and_keeps_permissions_and_a_load_drops_accumulated_gradients() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
    fs::File::create(&target).unwrap().set_permissions(PermissionsExt::from_mode(0o600)).unwrap();
    symlink(&target, &link).unwrap();
    on_ranks(2, |comm| {
        let parameters = parameters(comm, &[("data", 2)])?;
        let layer = parameters.layer("", |vb| vb.get(2, "x"))?;
        parameters.save(&link, &())?;
        parameters.accumulate(&(layer.module()? * f64::NAN)?.sum_all()?, 1)?;
        parameters.load(&target, &mut ())?;
        let gradients = parameters.backward(&layer.module()?.sum_all()?, 1)?;
        assert_eq!(elements(gradients.get(&parameters.all_vars()?[0]).unwrap()), [1.0; 2]);
        Ok(())
    });
    assert!(link.is_symlink() && target.metadata().unwrap().permissions().mode() & 0o777 == 0o600);
}
