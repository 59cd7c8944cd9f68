;; SIMD versions of the inner loops of core/internal/kernel, which explains them and checks their bounds.
;; They work in Go's memory. `make simd` joins this folder's files into simd.wasm, and by fuse.sed into fused.wasm.
;;
;; Counts are never zero, and are whole steps: 64 bytes, 16 floats, or 8 rows and columns.
;; Loops count down and never compare addresses, so they hold above 2 GiB too.
(import "go" "memory" (memory 1))

;; Comparisons, checksums and scans.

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

;; dst[i] = src[i] ^ dst[i-2400] ^ dst[i-1688] ^ dst[i-1464] ^ dst[i-1160]: the lags in bytes.go.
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

;; Casts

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
