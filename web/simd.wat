;; SIMD versions of the inner loops of core/internal/compute/kernel, which explains them and checks
;; their bounds. They work in Go's memory. `make simd` builds simd.wasm from this file.
;;
;; Counts are never zero, and are whole steps: 64 bytes, 16 floats, or 8 rows and columns.
;; Loops count down and never compare addresses, so they hold above 2 GiB too.
(module
  (import "go" "memory" (memory 1))

  (func (export "equal") (param $a i32) (param $b i32) (param $n i32) (result i32)
    (loop $next
      (v128.xor (v128.load (local.get $a)) (v128.load (local.get $b)))
      (v128.or (v128.xor (v128.load offset=16 (local.get $a)) (v128.load offset=16 (local.get $b))))
      (v128.or (v128.xor (v128.load offset=32 (local.get $a)) (v128.load offset=32 (local.get $b))))
      (v128.or (v128.xor (v128.load offset=48 (local.get $a)) (v128.load offset=48 (local.get $b))))
      (if (v128.any_true) (then (return (i32.const 0))))
      (local.set $a (i32.add (local.get $a) (i32.const 64)))
      (local.set $b (i32.add (local.get $b) (i32.const 64)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 64)))))
    (i32.const 1))

  ;; dst[i] = src[i] ^ dst[i-2400] ^ dst[i-1688] ^ dst[i-1464] ^ dst[i-1160]: the lags in crc.go.
  (func (export "fold_crc") (param $dst i32) (param $src i32) (param $n i32)
    (local $back i32)
    (local.set $back (i32.sub (local.get $dst) (i32.const 2400)))
    (loop $next
      (v128.store offset=2400 (local.get $back)
        (v128.xor (v128.load (local.get $src)) (v128.load (local.get $back)))
        (v128.xor (v128.load offset=712 (local.get $back)))
        (v128.xor (v128.load offset=936 (local.get $back)))
        (v128.xor (v128.load offset=1240 (local.get $back))))
      (v128.store offset=2416 (local.get $back)
        (v128.xor (v128.load offset=16 (local.get $src)) (v128.load offset=16 (local.get $back)))
        (v128.xor (v128.load offset=728 (local.get $back)))
        (v128.xor (v128.load offset=952 (local.get $back)))
        (v128.xor (v128.load offset=1256 (local.get $back))))
      (local.set $back (i32.add (local.get $back) (i32.const 32)))
      (local.set $src (i32.add (local.get $src) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 32))))))

  ;; Adding one to an exponent of all ones carries into the sign bit.
  (func (export "all_finite") (param $p i32) (param $n i32) (param $exponents i32) (result i32)
    (local $mask v128) (local $ones v128) (local $carries v128)
    (local.set $mask (i32x4.splat (local.get $exponents)))
    (local.set $ones (v128.andnot (local.get $mask) (i32x4.shl (local.get $mask) (i32.const 1))))
    (loop $next
      (i32x4.add (v128.and (v128.load (local.get $p)) (local.get $mask)) (local.get $ones))
      (v128.or (i32x4.add (v128.and (v128.load offset=16 (local.get $p)) (local.get $mask)) (local.get $ones)))
      (v128.or (i32x4.add (v128.and (v128.load offset=32 (local.get $p)) (local.get $mask)) (local.get $ones)))
      (v128.or (i32x4.add (v128.and (v128.load offset=48 (local.get $p)) (local.get $mask)) (local.get $ones)))
      (local.set $carries (v128.or (local.get $carries)))
      (local.set $p (i32.add (local.get $p) (i32.const 64)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 64)))))
    (i32.eqz (v128.any_true (v128.andnot (local.get $carries) (local.get $mask)))))

  ;; ---- Casts

  (func (export "widen_bf16") (param $dst i32) (param $src i32) (param $n i32)
    (loop $next
      (v128.store (local.get $dst) (i32x4.shl (v128.load16x4_u (local.get $src)) (i32.const 16)))
      (v128.store offset=16 (local.get $dst) (i32x4.shl (v128.load16x4_u offset=8 (local.get $src)) (i32.const 16)))
      (v128.store offset=32 (local.get $dst) (i32x4.shl (v128.load16x4_u offset=16 (local.get $src)) (i32.const 16)))
      (v128.store offset=48 (local.get $dst) (i32x4.shl (v128.load16x4_u offset=24 (local.get $src)) (i32.const 16)))
      (local.set $dst (i32.add (local.get $dst) (i32.const 64)))
      (local.set $src (i32.add (local.get $src) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 16))))))

  ;; Adds just under half a unit, and the rest of the half when the kept part is odd.
  (func (export "narrow_bf16") (param $dst i32) (param $src i32) (param $n i32)
    (local $x v128) (local $y v128) (local $one v128) (local $almostHalf v128) (local $nan v128)
    (local.set $one (i32x4.splat (i32.const 1)))
    (local.set $almostHalf (i32x4.splat (i32.const 0x7fff)))
    (local.set $nan (i16x8.splat (i32.const 0x7fc0)))
    (loop $next
      (local.set $x (v128.load (local.get $src)))
      (local.set $y (v128.load offset=16 (local.get $src)))
      (v128.store (local.get $dst) (v128.bitselect
        (local.get $nan)
        (i16x8.narrow_i32x4_s
          (i32x4.add (local.get $x) (local.get $almostHalf))
          (i32x4.add (v128.and (i32x4.shr_u (local.get $x) (i32.const 16)) (local.get $one)))
          (i32x4.shr_s (i32.const 16))
          (i32x4.add (local.get $y) (local.get $almostHalf))
          (i32x4.add (v128.and (i32x4.shr_u (local.get $y) (i32.const 16)) (local.get $one)))
          (i32x4.shr_s (i32.const 16)))
        (i16x8.narrow_i32x4_s (f32x4.ne (local.get $x) (local.get $x)) (f32x4.ne (local.get $y) (local.get $y)))))
      (local.set $dst (i32.add (local.get $dst) (i32.const 16)))
      (local.set $src (i32.add (local.get $src) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 8))))))

  (func (export "widen_f16") (param $dst i32) (param $src i32) (param $n i32)
    (local $half v128) (local $magnitude v128) (local $x v128)
    (loop $next
      (local.set $half (v128.load16x4_s (local.get $src)))
      (local.set $magnitude (v128.and (local.get $half) (i32x4.splat (i32.const 0x7fff))))
      (local.set $x (v128.bitselect
        ;; A subnormal counts units of 2^-24. A normal number needs 127-15 added to its exponent.
        (f32x4.mul (f32x4.convert_i32x4_s (local.get $magnitude)) (f32x4.splat (f32.const 0x1p-24)))
        (i32x4.add (i32x4.shl (local.get $magnitude) (i32.const 13)) (i32x4.splat (i32.const 0x38000000)))
        (i32x4.lt_s (local.get $magnitude) (i32x4.splat (i32.const 0x400)))))
      (v128.store (local.get $dst)
        ;; Inf and NaN get a full exponent, NaN its quiet bit, and all their sign.
        (v128.or (local.get $x) (v128.and (i32x4.gt_s (local.get $magnitude) (i32x4.splat (i32.const 0x7bff))) (i32x4.splat (i32.const 0x7f800000))))
        (v128.or (v128.and (i32x4.gt_s (local.get $magnitude) (i32x4.splat (i32.const 0x7c00))) (i32x4.splat (i32.const 0x400000))))
        (v128.or (i32x4.shl (i32x4.shr_u (local.get $half) (i32.const 31)) (i32.const 31))))
      (local.set $dst (i32.add (local.get $dst) (i32.const 16)))
      (local.set $src (i32.add (local.get $src) (i32.const 8)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 4))))))

  ;; Adding $shifter, a power of two 2^13 times as large, makes the processor round the magnitude
  ;; to half precision. The sum's last bits are then the significand.
  (func (export "narrow_f16") (param $dst i32) (param $src i32) (param $n i32)
    (local $x v128) (local $magnitude v128) (local $shifter v128) (local $half v128) (local $nan v128)
    (loop $next
      (local.set $x (v128.load (local.get $src)))
      ;; 2^16 stands for all that is too large, and subnormals are spaced as 2^-14 is.
      (local.set $magnitude (i32x4.min_s (f32x4.abs (local.get $x)) (i32x4.splat (i32.const 0x47800000))))
      (local.set $shifter (i32x4.add
        (i32x4.max_s (v128.and (local.get $magnitude) (i32x4.splat (i32.const 0x7f800000))) (i32x4.splat (i32.const 0x38800000)))
        (i32x4.splat (i32.const 0x06800000))))
      (local.set $half (i32x4.add
        (i32x4.sub (f32x4.add (local.get $magnitude) (local.get $shifter)) (local.get $shifter))
        (i32x4.shr_u (i32x4.sub (local.get $shifter) (i32x4.splat (i32.const 0x3f000000))) (i32.const 13))))
      ;; NaN has become Inf so far. It gets its quiet bit and the top of its payload.
      (local.set $nan (v128.or (v128.and (i32x4.shr_u (local.get $x) (i32.const 13)) (i32x4.splat (i32.const 0x3ff))) (i32x4.splat (i32.const 0x200))))
      (local.set $half
        (v128.or (local.get $half) (v128.and (local.get $nan) (f32x4.ne (local.get $x) (local.get $x))))
        (v128.or (i32x4.shl (i32x4.shr_u (local.get $x) (i32.const 31)) (i32.const 15))))
      (v128.store64_lane 0 (local.get $dst) (i16x8.narrow_i32x4_u (local.get $half) (local.get $half)))
      (local.set $dst (i32.add (local.get $dst) (i32.const 8)))
      (local.set $src (i32.add (local.get $src) (i32.const 16)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 4))))))

  ;; ---- Sums in float64. Four running totals keep the adder busy.

  (func $total (param $a v128) (param $b v128) (param $c v128) (param $d v128) (result f64)
    (local.set $a (f64x2.add (f64x2.add (local.get $a) (local.get $b)) (f64x2.add (local.get $c) (local.get $d))))
    (f64.add (f64x2.extract_lane 0 (local.get $a)) (f64x2.extract_lane 1 (local.get $a))))

  (func (export "sum") (param $p i32) (param $n i32) (result f64)
    (local $a v128) (local $b v128) (local $c v128) (local $d v128)
    (loop $next
      (local.set $a (f64x2.add (local.get $a) (f64x2.promote_low_f32x4 (v128.load64_zero (local.get $p)))))
      (local.set $b (f64x2.add (local.get $b) (f64x2.promote_low_f32x4 (v128.load64_zero offset=8 (local.get $p)))))
      (local.set $c (f64x2.add (local.get $c) (f64x2.promote_low_f32x4 (v128.load64_zero offset=16 (local.get $p)))))
      (local.set $d (f64x2.add (local.get $d) (f64x2.promote_low_f32x4 (v128.load64_zero offset=24 (local.get $p)))))
      (local.set $p (i32.add (local.get $p) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 8)))))
    (call $total (local.get $a) (local.get $b) (local.get $c) (local.get $d)))

  (func (export "squares") (param $p i32) (param $n i32) (result f64)
    (local $x v128) (local $a v128) (local $b v128) (local $c v128) (local $d v128)
    (loop $next
      (local.set $x (f64x2.promote_low_f32x4 (v128.load64_zero (local.get $p))))
      (local.set $a (f64x2.add (local.get $a) (f64x2.mul (local.get $x) (local.get $x))))
      (local.set $x (f64x2.promote_low_f32x4 (v128.load64_zero offset=8 (local.get $p))))
      (local.set $b (f64x2.add (local.get $b) (f64x2.mul (local.get $x) (local.get $x))))
      (local.set $x (f64x2.promote_low_f32x4 (v128.load64_zero offset=16 (local.get $p))))
      (local.set $c (f64x2.add (local.get $c) (f64x2.mul (local.get $x) (local.get $x))))
      (local.set $x (f64x2.promote_low_f32x4 (v128.load64_zero offset=24 (local.get $p))))
      (local.set $d (f64x2.add (local.get $d) (f64x2.mul (local.get $x) (local.get $x))))
      (local.set $p (i32.add (local.get $p) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 8)))))
    (call $total (local.get $a) (local.get $b) (local.get $c) (local.get $d)))

  (func (export "dot") (param $row i32) (param $probe i32) (param $n i32) (result f64)
    (local $a v128) (local $b v128) (local $c v128) (local $d v128)
    (loop $next
      (f64x2.promote_low_f32x4 (v128.load64_zero (local.get $row)))
      (local.set $a (f64x2.add (f64x2.mul (v128.load (local.get $probe))) (local.get $a)))
      (f64x2.promote_low_f32x4 (v128.load64_zero offset=8 (local.get $row)))
      (local.set $b (f64x2.add (f64x2.mul (v128.load offset=16 (local.get $probe))) (local.get $b)))
      (f64x2.promote_low_f32x4 (v128.load64_zero offset=16 (local.get $row)))
      (local.set $c (f64x2.add (f64x2.mul (v128.load offset=32 (local.get $probe))) (local.get $c)))
      (f64x2.promote_low_f32x4 (v128.load64_zero offset=24 (local.get $row)))
      (local.set $d (f64x2.add (f64x2.mul (v128.load offset=48 (local.get $probe))) (local.get $d)))
      (local.set $row (i32.add (local.get $row) (i32.const 32)))
      (local.set $probe (i32.add (local.get $probe) (i32.const 64)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 8)))))
    (call $total (local.get $a) (local.get $b) (local.get $c) (local.get $d)))

  ;; ---- The low-rank update of four rows, eight columns at a time.
  ;; The sums of row i stay in $left<i> and $right<i> for the whole rank.

  (func (export "low_rank")
    (param $dst i32) (param $b i32) (param $a i32) (param $n i32) (param $cols i32) (param $rank i32)
    (local $stride i32) (local $bStride i32) (local $k i32) (local $p i32) (local $q i32)
    (local $left v128) (local $right v128) (local $weight v128)
    (local $left0 v128) (local $left1 v128) (local $left2 v128) (local $left3 v128)
    (local $right0 v128) (local $right1 v128) (local $right2 v128) (local $right3 v128)
    (local.set $stride (i32.shl (local.get $cols) (i32.const 2)))
    (local.set $bStride (i32.shl (local.get $rank) (i32.const 2)))
    (loop $columns
      (local.set $left0 (local.tee $left1 (local.tee $left2 (local.tee $left3 (v128.const i64x2 0 0)))))
      (local.set $right0 (local.tee $right1 (local.tee $right2 (local.tee $right3 (v128.const i64x2 0 0)))))
      (local.set $p (local.get $a))
      (local.set $k (i32.const 0))
      (loop $ranks
        (local.set $left (v128.load (local.get $p)))
        (local.set $right (v128.load offset=16 (local.get $p)))
        (local.set $weight (v128.load32_splat (local.tee $q (i32.add (local.get $b) (local.get $k)))))
        (local.set $left0 (f32x4.add (local.get $left0) (f32x4.mul (local.get $weight) (local.get $left))))
        (local.set $right0 (f32x4.add (local.get $right0) (f32x4.mul (local.get $weight) (local.get $right))))
        (local.set $weight (v128.load32_splat (local.tee $q (i32.add (local.get $q) (local.get $bStride)))))
        (local.set $left1 (f32x4.add (local.get $left1) (f32x4.mul (local.get $weight) (local.get $left))))
        (local.set $right1 (f32x4.add (local.get $right1) (f32x4.mul (local.get $weight) (local.get $right))))
        (local.set $weight (v128.load32_splat (local.tee $q (i32.add (local.get $q) (local.get $bStride)))))
        (local.set $left2 (f32x4.add (local.get $left2) (f32x4.mul (local.get $weight) (local.get $left))))
        (local.set $right2 (f32x4.add (local.get $right2) (f32x4.mul (local.get $weight) (local.get $right))))
        (local.set $weight (v128.load32_splat (local.tee $q (i32.add (local.get $q) (local.get $bStride)))))
        (local.set $left3 (f32x4.add (local.get $left3) (f32x4.mul (local.get $weight) (local.get $left))))
        (local.set $right3 (f32x4.add (local.get $right3) (f32x4.mul (local.get $weight) (local.get $right))))
        (local.set $p (i32.add (local.get $p) (local.get $stride)))
        (br_if $ranks (i32.ne (local.tee $k (i32.add (local.get $k) (i32.const 4))) (local.get $bStride))))
      (local.set $p (local.get $dst))
      (v128.store (local.get $p) (local.get $left0))
      (v128.store offset=16 (local.get $p) (local.get $right0))
      (local.set $p (i32.add (local.get $p) (local.get $stride)))
      (v128.store (local.get $p) (local.get $left1))
      (v128.store offset=16 (local.get $p) (local.get $right1))
      (local.set $p (i32.add (local.get $p) (local.get $stride)))
      (v128.store (local.get $p) (local.get $left2))
      (v128.store offset=16 (local.get $p) (local.get $right2))
      (local.set $p (i32.add (local.get $p) (local.get $stride)))
      (v128.store (local.get $p) (local.get $left3))
      (v128.store offset=16 (local.get $p) (local.get $right3))
      (local.set $dst (i32.add (local.get $dst) (i32.const 32)))
      (local.set $a (i32.add (local.get $a) (i32.const 32)))
      (br_if $columns (local.tee $n (i32.sub (local.get $n) (i32.const 8))))))

  (func (export "add") (param $dst i32) (param $x i32) (param $y i32) (param $n i32)
    (loop $next
      (v128.store (local.get $dst) (f32x4.add (v128.load (local.get $x)) (v128.load (local.get $y))))
      (v128.store offset=16 (local.get $dst) (f32x4.add (v128.load offset=16 (local.get $x)) (v128.load offset=16 (local.get $y))))
      (local.set $dst (i32.add (local.get $dst) (i32.const 32)))
      (local.set $x (i32.add (local.get $x) (i32.const 32)))
      (local.set $y (i32.add (local.get $y) (i32.const 32)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 8))))))

  ;; $lanes is an auditLanes of audit.go. A true comparison is -1, so counts are subtracted.
  (func (export "audit") (param $got i32) (param $base i32) (param $update i32) (param $n i32) (param $lanes i32)
    (local $g v128) (local $b v128) (local $u v128) (local $x v128) (local $zero v128)
    (local $relative v128) (local $absolute v128)
    (local $right v128) (local $moved v128) (local $unchanged v128)
    (local $bases v128) (local $updates v128) (local $errors v128)
    (local.set $relative (v128.load32_splat offset=192 (local.get $lanes)))
    (local.set $absolute (v128.load32_splat offset=196 (local.get $lanes)))
    (loop $next
      (local.set $g (v128.load (local.get $got)))
      (local.set $b (v128.load (local.get $base)))
      (local.set $u (v128.load (local.get $update)))
      (local.set $x (f32x4.add (local.get $b) (local.get $u)))
      (local.set $x
        (f32x4.abs (f32x4.sub (local.get $g) (local.get $x)))
        (f32x4.sub (f32x4.pmax (f32x4.mul (v128.and (local.get $x) (i32x4.splat (i32.const 0x7f800000))) (local.get $relative)) (local.get $absolute))))
      (local.set $right (i32x4.sub (local.get $right) (f32x4.le (local.get $x) (local.get $zero))))
      (local.set $x (f32x4.ne (local.get $u) (local.get $zero)))
      (local.set $moved (i32x4.sub (local.get $moved) (local.get $x)))
      (local.set $unchanged (i32x4.sub (local.get $unchanged) (v128.and (local.get $x) (f32x4.eq (local.get $g) (local.get $b)))))
      (local.set $bases (f32x4.add (local.get $bases) (f32x4.mul (local.get $b) (local.get $b))))
      (local.set $updates (f32x4.add (local.get $updates) (f32x4.mul (local.get $u) (local.get $u))))
      (local.set $x (f32x4.sub (f32x4.sub (local.get $g) (local.get $b)) (local.get $u)))
      (local.set $errors (f32x4.add (local.get $errors) (f32x4.mul (local.get $x) (local.get $x))))
      (local.set $got (i32.add (local.get $got) (i32.const 16)))
      (local.set $base (i32.add (local.get $base) (i32.const 16)))
      (local.set $update (i32.add (local.get $update) (i32.const 16)))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 4)))))
    (v128.store (local.get $lanes) (local.get $right))
    (v128.store offset=32 (local.get $lanes) (local.get $moved))
    (v128.store offset=64 (local.get $lanes) (local.get $unchanged))
    (v128.store offset=96 (local.get $lanes) (local.get $bases))
    (v128.store offset=128 (local.get $lanes) (local.get $updates))
    (v128.store offset=160 (local.get $lanes) (local.get $errors)))

  ;; ---- Transposes, in squares of 4×4 elements, going down each strip of four columns.

  (func (export "transpose2")
    (param $dst i32) (param $dstStride i32) (param $src i32) (param $srcStride i32) (param $rows i32) (param $cols i32)
    (local $from i32) (local $to i32) (local $p i32) (local $n i32)
    (local $a v128) (local $b v128) (local $c v128) (local $d v128) (local $ab v128) (local $cd v128)
    (loop $strips
      (local.set $from (local.get $src))
      (local.set $to (local.get $dst))
      (local.set $n (local.get $rows))
      (loop $squares
        (local.set $a (v128.load64_zero (local.get $from)))
        (local.set $b (v128.load64_zero (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        (local.set $c (v128.load64_zero (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        (local.set $d (v128.load64_zero (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        ;; Interleave the rows' elements, then the pairs: $a gets columns 0 and 1, $b 2 and 3.
        (local.set $ab (i8x16.shuffle 0 1 16 17 2 3 18 19 4 5 20 21 6 7 22 23 (local.get $a) (local.get $b)))
        (local.set $cd (i8x16.shuffle 0 1 16 17 2 3 18 19 4 5 20 21 6 7 22 23 (local.get $c) (local.get $d)))
        (local.set $a (i8x16.shuffle 0 1 2 3 16 17 18 19 4 5 6 7 20 21 22 23 (local.get $ab) (local.get $cd)))
        (local.set $b (i8x16.shuffle 8 9 10 11 24 25 26 27 12 13 14 15 28 29 30 31 (local.get $ab) (local.get $cd)))
        (v128.store64_lane 0 (local.tee $p (local.get $to)) (local.get $a))
        (v128.store64_lane 1 (local.tee $p (i32.add (local.get $p) (local.get $dstStride))) (local.get $a))
        (v128.store64_lane 0 (local.tee $p (i32.add (local.get $p) (local.get $dstStride))) (local.get $b))
        (v128.store64_lane 1 (local.tee $p (i32.add (local.get $p) (local.get $dstStride))) (local.get $b))
        (local.set $from (i32.add (local.get $from) (local.get $srcStride)))
        (local.set $to (i32.add (local.get $to) (i32.const 8)))
        (br_if $squares (local.tee $n (i32.sub (local.get $n) (i32.const 4)))))
      (local.set $src (i32.add (local.get $src) (i32.const 8)))
      (local.set $dst (i32.add (local.get $dst) (i32.shl (local.get $dstStride) (i32.const 2))))
      (br_if $strips (local.tee $cols (i32.sub (local.get $cols) (i32.const 4))))))

  (func (export "transpose4")
    (param $dst i32) (param $dstStride i32) (param $src i32) (param $srcStride i32) (param $rows i32) (param $cols i32)
    (local $from i32) (local $to i32) (local $p i32) (local $n i32)
    (local $a v128) (local $b v128) (local $c v128) (local $d v128) (local $ab v128) (local $cd v128)
    (loop $strips
      (local.set $from (local.get $src))
      (local.set $to (local.get $dst))
      (local.set $n (local.get $rows))
      (loop $squares
        (local.set $a (v128.load (local.get $from)))
        (local.set $b (v128.load (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        (local.set $c (v128.load (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        (local.set $d (v128.load (local.tee $from (i32.add (local.get $from) (local.get $srcStride)))))
        ;; Interleave the rows' elements, then the pairs: for columns 0 and 1, then 2 and 3.
        (local.set $ab (i8x16.shuffle 0 1 2 3 16 17 18 19 4 5 6 7 20 21 22 23 (local.get $a) (local.get $b)))
        (local.set $cd (i8x16.shuffle 0 1 2 3 16 17 18 19 4 5 6 7 20 21 22 23 (local.get $c) (local.get $d)))
        (v128.store (local.tee $p (local.get $to))
          (i8x16.shuffle 0 1 2 3 4 5 6 7 16 17 18 19 20 21 22 23 (local.get $ab) (local.get $cd)))
        (v128.store (local.tee $p (i32.add (local.get $p) (local.get $dstStride)))
          (i8x16.shuffle 8 9 10 11 12 13 14 15 24 25 26 27 28 29 30 31 (local.get $ab) (local.get $cd)))
        (local.set $ab (i8x16.shuffle 8 9 10 11 24 25 26 27 12 13 14 15 28 29 30 31 (local.get $a) (local.get $b)))
        (local.set $cd (i8x16.shuffle 8 9 10 11 24 25 26 27 12 13 14 15 28 29 30 31 (local.get $c) (local.get $d)))
        (v128.store (local.tee $p (i32.add (local.get $p) (local.get $dstStride)))
          (i8x16.shuffle 0 1 2 3 4 5 6 7 16 17 18 19 20 21 22 23 (local.get $ab) (local.get $cd)))
        (v128.store (local.tee $p (i32.add (local.get $p) (local.get $dstStride)))
          (i8x16.shuffle 8 9 10 11 12 13 14 15 24 25 26 27 28 29 30 31 (local.get $ab) (local.get $cd)))
        (local.set $from (i32.add (local.get $from) (local.get $srcStride)))
        (local.set $to (i32.add (local.get $to) (i32.const 16)))
        (br_if $squares (local.tee $n (i32.sub (local.get $n) (i32.const 4)))))
      (local.set $src (i32.add (local.get $src) (i32.const 16)))
      (local.set $dst (i32.add (local.get $dst) (i32.shl (local.get $dstStride) (i32.const 2))))
      (br_if $strips (local.tee $cols (i32.sub (local.get $cols) (i32.const 4))))))

  ;; ---- The transposes' checks. They shuffle nothing: each element of a column is
  ;; fetched into its lane by its own address, and compared with a row of $t.

  (func (export "equal_transposed2")
    (param $t i32) (param $tStride i32) (param $src i32) (param $srcStride i32) (param $rows i32) (param $cols i32)
    (result i32)
    (local $down i32) (local $along i32) (local $n i32) (local $x v128) (local $diff v128)
    (loop $columns
      (local.set $down (local.get $src))
      (local.set $along (local.get $t))
      (local.set $n (local.get $rows))
      (loop $elements
        (local.set $x (v128.load16_splat (local.get $down)))
        (local.set $x (v128.load16_lane 1 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 2 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 3 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 4 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 5 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 6 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load16_lane 7 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $diff (v128.or (local.get $diff) (v128.xor (local.get $x) (v128.load (local.get $along)))))
        (local.set $down (i32.add (local.get $down) (local.get $srcStride)))
        (local.set $along (i32.add (local.get $along) (i32.const 16)))
        (br_if $elements (local.tee $n (i32.sub (local.get $n) (i32.const 8)))))
      (local.set $src (i32.add (local.get $src) (i32.const 2)))
      (local.set $t (i32.add (local.get $t) (local.get $tStride)))
      (br_if $columns (local.tee $cols (i32.sub (local.get $cols) (i32.const 1)))))
    (i32.eqz (v128.any_true (local.get $diff))))

  (func (export "equal_transposed4")
    (param $t i32) (param $tStride i32) (param $src i32) (param $srcStride i32) (param $rows i32) (param $cols i32)
    (result i32)
    (local $down i32) (local $along i32) (local $n i32) (local $x v128) (local $diff v128)
    (loop $columns
      (local.set $down (local.get $src))
      (local.set $along (local.get $t))
      (local.set $n (local.get $rows))
      (loop $elements
        (local.set $x (v128.load32_zero (local.get $down)))
        (local.set $x (v128.load32_lane 1 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load32_lane 2 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $x (v128.load32_lane 3 (local.tee $down (i32.add (local.get $down) (local.get $srcStride))) (local.get $x)))
        (local.set $diff (v128.or (local.get $diff) (v128.xor (local.get $x) (v128.load (local.get $along)))))
        (local.set $down (i32.add (local.get $down) (local.get $srcStride)))
        (local.set $along (i32.add (local.get $along) (i32.const 16)))
        (br_if $elements (local.tee $n (i32.sub (local.get $n) (i32.const 4)))))
      (local.set $src (i32.add (local.get $src) (i32.const 4)))
      (local.set $t (i32.add (local.get $t) (local.get $tStride)))
      (br_if $columns (local.tee $cols (i32.sub (local.get $cols) (i32.const 1)))))
    (i32.eqz (v128.any_true (local.get $diff))))
)
